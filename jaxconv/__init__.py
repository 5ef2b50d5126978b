"""Fast convolution and group norm for JAX, forward and backward."""

import pkgutil as _pkgutil

# Run from a checkout's root, this folder shadows the installed package. Its binary is still wanted.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jaxconv import checkpoint_policies
from jaxconv._conv.api import conv, conv_general_dilated, conv_transpose, conv_with_general_padding
from jaxconv._core.export import export_checks
from jaxconv._core.options import options, set_options
from jaxconv._norm.api import group_norm

__all__ = [
    "checkpoint_policies",
    "conv",
    "conv_general_dilated",
    "conv_transpose",
    "conv_with_general_padding",
    "export_checks",
    "group_norm",
    "options",
    "set_options",
]
