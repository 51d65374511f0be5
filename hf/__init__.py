"""Other libraries' models: reading Hugging Face folders, adapters through peft, and export."""
