"""A job with a slow start and a quick end. Its last rank starts slowest."""

import os
import time


def read_vocabulary():
    time.sleep(1 + int(os.environ.get("RANK", 0)))


def main():
    time.sleep(0.3)


read_vocabulary()
main()
