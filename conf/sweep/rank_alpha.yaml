# python train.py sweep=rank_alpha data.dir=./calls
lora.r: [4, 8, 16, 32]
lora.alpha: [8, 16, 32, 64]
