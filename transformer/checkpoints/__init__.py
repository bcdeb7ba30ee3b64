"""Reading checkpoints from the Hugging Face hub or a folder, and writing our own. Nothing is unpickled."""
