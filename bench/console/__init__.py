"""What the Python programs of bench/ share of reading options and printing."""
