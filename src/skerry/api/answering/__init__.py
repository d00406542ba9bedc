"""What `Model` is made of: prompts and options on the way in, pieces and completions on the way out."""
