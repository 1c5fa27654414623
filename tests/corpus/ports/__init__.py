"""Pairs of implementations of one model, clean and with seeded bugs. No module name is shared."""

from corpus.ports.decoder import DECODER, MIXTURE
from corpus.ports.encoders import DENOISER, PADDED_ENCODER, SORTED_EXPERTS, TAGGER
from corpus.ports.images import MIXER, U_NET
from corpus.ports.sequences import RECURRENT, STATE_SPACE, TRANSLATOR
from corpus.ports.vision import CONV_NET

FAMILIES = [DECODER, MIXTURE, CONV_NET, RECURRENT, STATE_SPACE, TRANSLATOR, U_NET, MIXER]
FAMILIES += [PADDED_ENCODER, DENOISER, TAGGER, SORTED_EXPERTS]
