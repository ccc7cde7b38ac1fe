# The example trainer on two pipeline stages. From the examples folder:
#   mpirun -n 2 preheat run ../configs/pipeline.yaml --out run
parallel:
  pp: 2
  tp: 1
  dp: auto

job:
  command: [python, train.py, --pp, 2]
  steps: 4

# Optional: a LibTorch model on the same ranks, for the stage and capture self-checks.
model:
  hidden_size: 64
  heads: 4
  intermediate_size: 128
  layers: 2
  vocab_size: 256
batch:
  micro_batch: 4
  seq_len: 32
