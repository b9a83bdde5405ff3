"""The frozen recipe: backbone features that are extracted once, cached and shared by all runs."""
