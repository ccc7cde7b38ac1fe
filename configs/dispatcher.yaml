# Inference: there is no optimizer, so each pass runs the job to its end. From the examples folder:
#   preheat run ../configs/dispatcher.yaml --out run
job:
  command: [python, dispatcher.py]
  steps: 0
