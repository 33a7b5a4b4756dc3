site_name: llama_cpp_python
theme:
  name: readthedocs
markdown_extensions:
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # The signatures that programs see are made at import.
            force_inspection: true
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            show_signature: false
            members_order: source
            merge_init_into_class: true
            filters: ["!^_"]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Quick start: index.md
  - Install: install.md
  - GPUs: gpu.md
  - Platforms: platforms.md
  - Another llama.cpp: pin.md
  - Models: models.md
  - Moving from llama-cpp-python or the fork: compatibility.md
  - Memory and lifetime: memory.md
  - Isolation: isolation.md
  - Images, audio and video: media.md
  - Agents: agents.md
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
