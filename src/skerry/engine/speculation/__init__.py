"""Guesses an answer's next tokens from its context, so that one step can check several. See docs/speculation.md."""
