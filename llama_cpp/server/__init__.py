"""An HTTP server with OpenAI's API: `python -m llama_cpp.server --model model.gguf`. Needs the extra `server`."""
