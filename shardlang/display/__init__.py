"""Text and HTML, made from plain descriptions."""
