"""The HTML report of `stepwell inspect`."""
