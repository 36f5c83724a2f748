import pickle
import warnings

import pytest

from hf_ext.wording import Wording, about_prompt, for_command, for_server, option

QUOTED = "Prompt 0: max_new_tokens"
ERROR = TypeError(about_prompt(3, ValueError(Wording(f"Got {QUOTED!r}. Raise ", option("max_new_tokens"), "."))))


@pytest.mark.parametrize("error", [ERROR, pickle.loads(pickle.dumps(ERROR))])
def test_each_reader_gets_their_own_terms_and_the_same_quotation(error):
    assert str(error) == f"Prompt 3: Got {QUOTED!r}. Raise max_new_tokens."
    assert for_command(error) == f"Got {QUOTED!r}. Raise --max-new-tokens."
    assert for_server(error) == f"Got {QUOTED!r}. Raise max_new_tokens."


def test_a_warning_keeps_its_terms():
    with pytest.warns(UserWarning, match="^top_k is idle") as caught:
        warnings.warn(Wording(option("top_k"), " is idle."), stacklevel=1)
    assert for_command(caught[0].message) == "--top-k is idle."


@pytest.mark.parametrize("problem", [QUOTED, ValueError(QUOTED), OSError(2, QUOTED), KeyError(QUOTED), ValueError()])
def test_other_messages_are_left_alone(problem):
    assert for_command(problem) == for_server(problem) == str(problem)
