from .objectives import advantages as advantages
from .objectives import aggregations as aggregations
from .objectives import kl as kl
from .objectives import surrogates as surrogates
from .objectives.advantages import group_advantages as group_advantages
