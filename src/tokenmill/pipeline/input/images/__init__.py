"""From the images in a request to the pixels and placeholders that a model takes."""
