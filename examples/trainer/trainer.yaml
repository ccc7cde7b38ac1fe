# The run of the example trainer, for 1, 2, 4 or 8 replicas. `preheat plan` shows its warmup.
batch:
  micro_batch: 1
  seq_len: 32
  total_tokens: 1024
  warmup_steps: 20
capture:
  segments:
    - {steps: 20, key: {tokens: 32, context: 2}}
    - {steps: 20, key: {tokens: 64, context: 2}}
    - {steps: 20, key: {tokens: 64, context: 4}}
