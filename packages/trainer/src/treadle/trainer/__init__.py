"""What an app is made of: config, data, engines and a sampler in place, the stream, and the run."""

import lazy_loader

# The names are in __init__.pyi. They load when first used, so that the report and the trackers need no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
