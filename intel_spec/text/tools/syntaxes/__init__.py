"""One file for each syntax. A model's is found from its chat template."""

from intel_spec.text.tokenizer import Tokenizer
from intel_spec.text.tools.syntax import Syntax
from intel_spec.text.tools.syntaxes.gemma4 import Gemma4
from intel_spec.text.tools.syntaxes.glm import Glm
from intel_spec.text.tools.syntaxes.granite import Granite
from intel_spec.text.tools.syntaxes.harmony import Harmony
from intel_spec.text.tools.syntaxes.hermes import Hermes
from intel_spec.text.tools.syntaxes.lfm2 import Lfm2
from intel_spec.text.tools.syntaxes.llama3 import Llama3
from intel_spec.text.tools.syntaxes.mistral import Mistral
from intel_spec.text.tools.syntaxes.muse import Muse
from intel_spec.text.tools.syntaxes.phi4 import Phi4
from intel_spec.text.tools.syntaxes.qwen_xml import QwenXml

_KINDS: tuple[type[Syntax], ...] = (
    *(Harmony, Muse, Gemma4, QwenXml, Glm),
    *(Lfm2, Mistral, Phi4, Granite, Llama3),
)


def find_syntax(tokenizer: Tokenizer) -> Syntax:
    """Hermes's is the commonest, and the one that a model without any is taught."""
    return next(filter(None, (kind.of(tokenizer) for kind in _KINDS)), Hermes.of(tokenizer))
