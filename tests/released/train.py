"""Write the capture beside this file."""

import shop

import fxnan

model, (tokens, keep) = shop.build()
keep[1] = False
with fxnan.watch(on_fault="skip", capture_dir="captures"):
    model(tokens, keep).backward()
