"""What layouts are built from. No module here is a layout itself."""
