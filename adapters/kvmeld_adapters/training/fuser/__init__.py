"""Training Cache-to-Cache fusers."""
