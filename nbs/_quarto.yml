project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap

website:
  search: true
  page-navigation: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
