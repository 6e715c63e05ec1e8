project:
  output-dir: _docs

website:
  title: "visdial_repro"
  site-url: "/"
  description: "A literate replication of MVAN and UTC on VisDial"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
