"""All that the core knows of Keras, which it never imports."""
