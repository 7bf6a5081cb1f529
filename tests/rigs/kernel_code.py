"""Find the Triton kernels in the code that Inductor generates."""

import re


def kernel_codes(source):
    """Give each kernel's parameters and body. Its name is left out, since that counts the kernels before it."""
    return [code.rstrip() for code in re.findall(r"^def triton_\w+(\(.*\n(?:(?:    .*)?\n)*)", source, re.MULTILINE)]
