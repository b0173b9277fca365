"""The Hugging Face hub: locating and downloading models, writing model cards, and uploading."""
