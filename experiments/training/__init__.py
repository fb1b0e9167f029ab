"""Data, the trainer, ablation plans and their statistics."""
