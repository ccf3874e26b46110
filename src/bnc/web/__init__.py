"""The offline HTML report and the review server.

| module | contents |
| --- | --- |
| `verdict` | whether the model can be used, and what adapting did |
| `paths` | relative paths and shell commands for display |
| `content` | a model's predictions on the data: the input of both pages |
| `sections` | the bounded selection of rows that each section shows |
| `rendering` | templates, assets and image encoding |
| `report` | `write_report` |
| `label_store` | the labels file of a review |
| `session` | re-adaptation in a background thread |
| `server` | `run_review` and its HTTP routes |
"""
