"""The torchrun command, as a file that the harness can launch."""

from torch.distributed.run import main

if __name__ == "__main__":
    main()
