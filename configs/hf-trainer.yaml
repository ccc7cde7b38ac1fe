# Hugging Face's Trainer on distilgpt2, with DDP over all ranks. From the examples folder:
#   mpirun -n 2 preheat run ../configs/hf-trainer.yaml --out run
job:
  command:
    - python
    - hf_trainer.py
    - --output_dir=checkpoints
    - --torch_compile=true
    - --per_device_train_batch_size=2
    - --max_steps=6
    - --logging_steps=1
  # The model is downloaded once, and stays for the job.
  writable: [~/.cache/huggingface]
