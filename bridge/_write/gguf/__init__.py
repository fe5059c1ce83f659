"""The file that llama.cpp runs. It is written, and never read."""
