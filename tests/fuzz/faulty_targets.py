"""Targets with the faults that the fuzzer is there to find."""

from tailrace.wire.errors import TailraceError


class Raising:
    def __init__(self, folder):
        pass

    def make(self, generator, number):
        return number

    def feed(self, number):
        if number == 0:
            bytes(2**31)
        elif number == 1:
            raise KeyError(number)
        elif number == 2:
            raise TailraceError("the whole input, echoed " * 100)


class Hanging(Raising):
    CPU_SECONDS = 0.2

    def feed(self, number):
        while number == 1:
            pass
