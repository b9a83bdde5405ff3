"""Terminal output, figures and the HTML report."""
