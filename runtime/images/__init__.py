"""From a user's picture to the inputs of the vision encoder. Only reading one needs Pillow."""
