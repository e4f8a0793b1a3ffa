"""Models on disk: opening them, and converting to and from the Hugging Face and PEFT formats."""
