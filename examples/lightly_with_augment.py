"""A plain lightly SimCLR script, in which `fastssl.Augment` replaces the transform and DataLoader.

Pass a .npy file of uint8 images [N, H, W, 3].
"""

import sys

import numpy as np
import torch
import torchvision
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead

import fastssl

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.resnet18()
model.fc = SimCLRProjectionHead(512, 512, 128)
model.to(device, memory_format=torch.channels_last)
criterion, optimizer = NTXentLoss(), torch.optim.SGD(model.parameters(), lr=0.06)

# Before: DataLoader(LightlyDataset(..., transform=SimCLRTransform(input_size=32)), num_workers=8)
images = torch.from_numpy(np.load(sys.argv[1])).to(device)
augment = fastssl.Augment(size=32, views=2, method="simclr")

for epoch in range(10):
    for batch in torch.randperm(len(images)).tensor_split(max(1, len(images) // 256)):
        x0, x1 = augment(images[batch]).views
        loss = criterion(model(x0), model(x1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
