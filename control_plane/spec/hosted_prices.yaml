# List prices of hosted APIs, in US dollars per million tokens. They change often: check them.
# To edit: headway cost --print-prices > prices.yaml, and pass --prices prices.yaml.
dated: late 2024
models:
  claude-3-5-sonnet:
    input: 3
    output: 15
  haiku-3.5:
    input: 1.25
    output: 5
  gpt-4o:
    input: 5
    output: 15
  gpt-4o-mini:
    input: 0.15
    output: 0.60
