# python train.py sweep=rank data.dir=./calls
lora.r: [4, 8, 16, 32]
