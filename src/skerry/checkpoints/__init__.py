"""Files: GGUF, safetensors and the hub. Reads are lazy and writes are atomic."""
