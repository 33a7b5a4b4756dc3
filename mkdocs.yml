site_name: llama_cpp_python
theme:
  name: readthedocs
markdown_extensions:
  - toc:
      permalink: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Quick start: index.md
  - Install: install.md
  - Models: models.md
  - Moving from llama-cpp-python or the fork: compatibility.md
  - Memory and lifetime: memory.md
  - Images, audio and video: media.md
  - Tools and structured output: tools.md
  - Sampling and grammars: sampling.md
  - Speculation: speculation.md
  - Concurrency: concurrency.md
  - Embeddings and rerank: embeddings.md
  - Saved states and caches: state.md
  - Server: server.md
  - Command line: cli.md
  - More than one machine: scaling.md
  - Limits and errors: limits.md
  - Performance: performance.md
  - API reference: api.md
  - Architecture: architecture.md
