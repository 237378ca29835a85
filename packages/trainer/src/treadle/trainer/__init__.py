"""What an app is made of: config, data, engines and a sampler in place, the stream, and the run."""

import gc

import lazy_loader

# Importing torch and transformers makes most of a million lasting objects. By default the collector would go
# through them all ten times meanwhile. Young garbage is collected as often as ever.
gc.set_threshold(*gc.get_threshold()[:2], 200)

# The names are in __init__.pyi. They load when first used, so that the report and the trackers need no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
