"""mupkit's own trainer, for a small stand-in of the user's model: config, data, train and sweep."""
