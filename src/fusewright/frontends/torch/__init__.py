"""The PyTorch front end: graphs of ATen operators, as `torch.compile` hands them over. Only it imports PyTorch."""
