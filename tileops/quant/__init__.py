from tileops.quant._int4 import *  # noqa
from tileops.quant._sparse24 import *  # noqa
