# `zensical serve` shows the manual, and `zensical build --strict` writes it to site/.
site_name: asgi_ratelimit
site_description: Rate-limiting middleware for Python ASGI and WSGI apps

# With --strict, each of these warnings fails the build.
validation:
  invalid_links: true
  invalid_link_anchors: true

# The site fetches nothing from other hosts. That rules out web fonts, and also `repo_url`, for
# which the theme asks the repository's host for statistics.
theme:
  font: false
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight

extra_css: [site.css]

plugins:
  - search:
      # Split at dots and brackets too, so that "acquire" finds `Limiter.acquire(name, key)`.
      separator: '[\s\-.,:=()\[\]"/]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Start: [index.md, frameworks.md, migrating.md]
  - Set your limits: [limits.md, callers.md, responses.md, costs.md, billing.md]
  - Common jobs: [recipes.md, outbound.md]
  - Run in production: [stores.md, redis.md, hotkv.md, outages.md, operating.md, bans.md]
  - Reference: [policy.md, api.md, cli.md, internals.md, performance.md, architecture.md]
