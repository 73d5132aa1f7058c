"""Fine-tunes a Hugging Face language model with onepass's loss and optimiser."""
