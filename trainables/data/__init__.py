"""Task definitions, dataset loading, augmentation and batch sampling."""
