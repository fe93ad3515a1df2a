from .base import Backbone as Backbone
from .base import Encoded as Encoded
from .base import TokenTable as TokenTable
from .errors import UserError as UserError
from .hf.backbone import HuggingFaceBackbone as HuggingFaceBackbone
from .lstm.backbone import LstmBackbone as LstmBackbone
from .static.backbone import StaticBackbone as StaticBackbone
from .text import Text as Text
