"""Suggests the suite of a name, without importing any suite that starts JAX."""

import re

_PATTERNS = {
    "brax": r"ant|halfcheetah|hopper|humanoid(standup)?|inverted_\w+|pusher|reacher|walker2d",
    "playground": r"(Acrobot|Cartpole|Cheetah|Finger|Go1|Hopper|Humanoid|Panda|Walker)[A-Z]\w+",
    "craftax": r"Craftax-.*",
    "jumanji": r"(BinPack|CVRP|Game2048|JobShop|Knapsack|Maze|Snake|Sokoban|Sudoku|Tetris|TSP)-v\d",
    "jaxmarl": r"MPE_.*|overcooked.*|\w*SMAX.*|hanabi|coin_game|switch_riddle|jaxnav",
    "pgx": r"tic_tac_toe|connect_four|\w*chess|go_\d+x\d+|hex|othello|\w*shogi|backgammon"
    r"|kuhn_poker|leduc_holdem|2048",
    "navix": r"Navix-.*",
    "xminigrid": r"(XLand-)?MiniGrid-.*",
    "gymnasium": r"ALE/.*",
}


def suggest_suite(task: str) -> str | None:
    """Return the prefix under which `task` is probably found."""
    import gymnasium

    matches = (suite for suite, pattern in _PATTERNS.items() if re.fullmatch(pattern, task))
    return "gymnasium" if task in gymnasium.registry else next(matches, None)
