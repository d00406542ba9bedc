"""Speed and quality, measured through the calls that users make."""
