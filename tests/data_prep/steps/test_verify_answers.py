import gzip
import json
import re

import pytest

from data_prep.answers.finding import final_answer
from data_prep.steps.verifiers.verify_answers import find_answer, math_fault
from tests.support.shared import DATA, needs_data


def benchmark(name):
    with gzip.open(DATA / "benchmarks" / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


# A reference, answers that equal it, and answers that do not.
ANSWERS = [
    ("1, 2, 3", ["3, 2, 1", r"\{1,2,3\}", "1, 2 and 3"], ["3", "1", "1, 2", "123", "6", "1, 2, 3, 4"]),
    ("216 and 512", ["512, 216", r"216 \text{ and } 512"], ["512", "216", "728"]),
    ("x = 2 or x = -3", ["-3, 2"], ["2", "-3", "2, 3"]),
    ("x = 2, y = 5", ["y = 5, x = 2"], ["x = 5, y = 2", "5"]),
    ("(1, 200)", [r"\left(1,200\right)"], ["1200", "(200, 1)", "200", "[1, 200]"]),
    ("2 3", ["2, 3"], ["23", "5", "6", "3"]),
    (r"2\sqrt{3} \text{ square units}", [r"\sqrt{12}", "2√3", "2*sqrt(3)"], ["2", "3", r"\sqrt{3}"]),
    ("5π", [r"5\pi", "5 pi", r"\pi \cdot 5"], ["5", r"\pi", "15.7"]),
    ("3xyz", ["3zyx", "3 x y z"], ["3", "3xy", "xyz"]),
    ("3 abc", ["3cab"], ["3"]),
    ("2mg", [r"g \cdot 2m"], ["2"]),
    ("3Δ + 2 lambda", [r"2\lambda + 3\Delta"], ["3", "5"]),
    ("2πR", [r"2 R \pi"], [r"2 \pi r"]),
    ("10-15", ["10 - 15", "10–15"], ["20-25", "-5"]),
    ("Ann, by 5 m", ["5", r"\text{Ann wins by 5 meters}"], [r"\text{Bob, by 5 m}"]),
    ("Ann owes Bob 5 dollars", ["5"], [r"\text{Bob owes Ann 5 dollars}"]),
    (
        "min 2, max 5",
        ["2, 5", r"\text{max } 5, \text{min } 2", r"\text{minimum } 2, \text{maximum } 5"],
        ["5, 2", r"\text{min } 5, \text{max } 2", r"\text{max } 2, \text{min } 5"],
    ),
    ("3 to 5", [r"3 \text{ to } 5.0"], [r"5 \text{ to } 3", "5, 3"]),
    ("7 remainder 2", ["7, 2"], [r"2 \text{ remainder } 7"]),
    ("12/4/2024", ["12/04/2024"], ["3/2024", "4/12/2024"]),
    ("0101", [r"\text{0101}"], ["101", "00101"]),
    ("0x1F", [r"\text{0x1F}"], ["0x2F", "0"]),
    ("7 R 2", [r"7 \text{ R } 2"], ["2 R 7"]),
    ("A^T", ["A^{T}"], ["A"]),
    (r"\vec{a} \times \vec{b}", [r"\vec a\times\vec b"], [r"\vec{b} \times \vec{a}"]),
    ("x < 1 or x > 2", [r"x > 2 \text{ or } x < 1"], [r"x < 1 \text{ and } x > 2"]),
    ("025", ["25", "25.0"], ["250"]),
    (r"0.\overline{076923}", ["1/13"], ["1/12"]),
    ("sin 30°", [r"\sin(30^{\circ})", "1/2", r"\cos 60^\circ", r"\sin\frac{\pi}{6}"], [r"\sin 30", r"\sin(30)"]),
    (r"\cos(x + 30^\circ)", [r"\cos(x + \pi/6)"], [r"\cos(x + 30)"]),
    ("3×4", [r"3 \times 4", "3x4", "12"], ["2×6", "4×3", "2 x 6"]),
    (r"2^2 \cdot 3", ["3 × 2²", "2 × 2 × 3"], ["4 × 3", "2 × 6"]),
    ("(2, 3)", ["2, 3"], ["3, 2"]),
    ("AB", [r"\text{AB}", r"A \cdot B"], ["BA", "B A", r"B \times A"]),
    ("2AB + C", ["C + 2AB"], ["2BA + C"]),
    ("A^{-1}B", [], ["BA^{-1}"]),
    ("AB - BA", ["AB-BA"], ["BA - AB", "0"]),
    ("A(B + C)", ["AB + AC"], ["(B + C)A", "BA + CA"]),
    (r"\frac{AB}{CD}", ["(AB)/(CD)"], [r"\frac{BA}{CD}"]),
    (r"\angle ABC", [], [r"\angle BAC"]),
    (r"\overrightarrow{AB}", [], [r"\overrightarrow{BA}"]),
    (r"\mathbf{a} \times \mathbf{b}", [r"\vec{a}\times\vec{b}"], [r"\mathbf{b} \times \mathbf{a}"]),
    ("2xR + A", ["A + 2Rx"], []),
    ("BCA", [r"\text{BCA}"], ["ABC"]),
    ("R", ["R"], ["r"]),
    ("20% decrease", [r"20\%", r"20\% \text{ reduction}"], [r"20\% \text{ increase}"]),
    ("a loss of 40 dollars", ["40"], [r"40 \text{ dollars profit}"]),
    ("5 m/s downward", [r"5 \text{ m/s}"], [r"5 \text{ m/s upward}"]),
    ("Yes, 5", ["5"], [r"\text{No, } 5"]),
    ("Monday at 5 pm", [r"5 \text{ pm}"], [r"\text{Tuesday at } 5 \text{ pm}"]),
    ("增加了20%", [r"20\%"], [r"\text{减少了}20\%"]),
    ("XI", [r"\text{XI}"], ["IX"]),
    ("1-2-3", ["1 - 2 - 3"], ["1-3-2"]),
    ("f(2) = 5", ["f(2)=5"], ["f(3) = 5"]),
    (
        "12 boys and 8 girls",
        [r"8 \text{ girls}, 12 \text{ boys}", "12, 8"],
        [r"8 \text{ boys and } 12 \text{ girls}", r"12 \text{ girls and } 8 \text{ boys}"],
    ),
    ("Alice 5, Bob 3", [r"\text{Bob } 3, \text{Alice } 5"], [r"\text{Alice } 3, \text{Bob } 5"]),
    ("the zeros are 2 and 5", [r"\text{the zeros are } 5 \text{ and } 2"], ["5"]),
    ("1:2:3", ["2:4:6"], ["2:3:4", "1:6"]),
    ("1, 1, 2", ["2, 1, 1"], ["1, 2", "1, 2, 2"]),
    ("(1, 2)", ["(1, 4/2)"], [r"\{1, 2\}"]),
    (r"\varnothing", [r"\emptyset", "∅"], ["0"]),
    ("2024-01-02", ["2024-1-2"], ["2024-02-01", "2021"]),
    ("5", ["5 degrees"], [r"\text{negative }5", r"5 \text{ below zero}"]),
    (r"5 \text{ mA}", ["5", r"5\,\mathrm{mA}"], [r"5 \text{ kA}", r"5 \text{ V}"]),
    (r"5 \text{ ns}", ["5"], ["5 seconds", r"5 \text{ ps}"]),
    ("5 mg", ["5", "5 milligrams", r"5 \text{ mg}"], ["5 Mg", r"5 \text{ Mg}", "5 g", "5 µg", "5 megagrams"]),
    ("5 MV", [r"5\,\mathrm{MV}", "5 megavolts"], ["5 mV", "5 millivolts"]),
    ("8 MB", ["8 megabytes", "8 mb"], ["8 Mb", "8 kilobytes"]),
    ("5 nm", ["5 nanometres"], ["5 Nm"]),
    ("2 km", ["2 KM", "2 Km", "2 kms"], ["2 mm", "2 Mm"]),
    (r"5 \text{ m}", ["5 meters"], [r"5 \text{ M}", "5 µm", r"5\,\mu\text{m}"]),
    (
        "5 µm",
        ["5", "5μm", r"5\,\mu\text{m}", r"5 \text{ µm}", r"5\ \mu m", "5 microns", "5 micrometers"],
        [r"5 \text{ m}", "5 mm", "5 µs", "5 meters"],
    ),
    ("2μg", [r"2 g \mu"], ["2"]),
    ("5 milliamps", [r"5 \text{ mA}"], ["5 amps", "5 microamps"]),
    (r"5 \text{ m/s}", ["5 meters per second", r"5 \text{ m s}^{-1}"], [r"5 \text{ s/m}", r"5 \text{ m s}"]),
    (r"5 \text{ m}^2/\text{s}", ["5 square meters per second"], [r"5 \text{ m/s}^2"]),
    (r"4 \text{ J/(kg mol)}", [r"4 \text{ J/kg/mol}"], [r"4 \text{ J/(g mol)}"]),
    ("60 mph", ["60 miles per hour", "60 miles an hour"], ["60 hours per mile", "60 miles"]),
    ("£5", ["5 pounds", "5"], ["5 lb", "5 euros"]),
    ("5 apples", ["5", "5 green apples"], ["5 oranges", "5 kg"]),
    ("3:1", ["6:2", "3 : 1", "3∶1", r"\frac{3}{1}"], ["3", "1", "1:3", "3.0", "3, 1"]),
    ("x:y = 3:1", ["x:y = 6:2"], ["3"]),
    ("2 kW", ["2 kilowatts"], ["2 watts"]),
    (r"\textbf{(C)}\ 12", ["12", "C", r"\text{(C)}", "(C) 12.0"], ["B", "13", "(B) 12", "(C) 13", "(C) 12, (D) 13"]),
    ("2ab", ["2 b a"], ["2"]),
    ("4t", [r"t \cdot 4"], ["4", "4s"]),
    ("3 + 4i", ["4i + 3", r"3 + 4\mathrm{i}"], ["3", "7", "3 - 4i"]),
    ("2 × 3 × 5", ["30"], ["2", "5"]),
    ("2^10", ["1024", "2¹⁰", "2**10"], ["2", "10", "0", "210"]),
    ("5!", ["120"], ["5"]),
    ("−7", ["-7", "–7", "－７", "negative 7"], ["7"]),
    ("±3", [r"\pm 3", "3, -3"], ["3", "-3"]),
    ("x ≥ 3", [r"3 \le x", r"[3, \infty)"], ["3", "x > 3", "x ≤ 3"]),
    ("2½", ["2.5", "5/2", "2 1/2", r"2\frac12"], ["2", "1", "21/2", "0.5"]),
    ("3", ["3.0", "x = 3", "1.5(2)", "2(1.5)", "1 + 2 = 3"], ["2x = 3", "x^2 = 3", "3 or 4", "-3", "3x", "3.01"]),
    ("12 cm²", ["12", r"12\text{ cm}^2", "12 square centimeters"], ["2", "144", r"12\text{ cm}", r"12 \text{ m}^2"]),
    (r"45 \text{ units}^2", ["45 square cm"], [r"45 \text{ units}^3"]),
    ("5 km", ["5", "5km", r"5\,\mathrm{km}", "5 kilometres"], [r"5 \text{ m}", "5 kg", "5 miles"]),
    ("9.8 m/s^2", ["9.8", r"9.8 \text{ m/s}^2"], ["2", r"9.8 \text{ m/s}"]),
    ("3 hours 20 minutes", ["3 hr and 20 min"], ["3", "20", "60", "20 hours 3 minutes"]),
    ("4:30 p.m.", [r"\text{4:30 PM}"], ["4:30 am", "2:15 pm", "4", "30"]),
    ("June 20", [r"\text{June 20}"], ["July 20", "20"]),
    ("$1,250.50", ["1250.5", r"\$1{,}250.50", "1250.50 dollars"], ["1", "250.5", "1250.50 cents"]),
    ("90°", ["90", r"90^{\circ}", "90 degrees"], ["90 radians", "9"]),
    ("12.5%", [r"12.5\%", "12.5", "0.125", "1/8"], [r"0.125\%", "12", "1250"]),
    ("5 million", ["5000000", r"5 \times 10^6", "500万"], ["5", "5 billion"]),
    ("more than 5", ["more than 5"], ["5", "less than 5"]),
    ("204_5", ["204_{5}", "204"], ["204_6", "5"]),
    (r"1.6 \times 10^{-19}", ["1.6e-19", "16 × 10⁻²⁰"], [r"3.2 \times 10^{-19}", r"1.6 \times 10^{-20}", "0", "1.6"]),
    (r"6.02 \times 10^{23}", ["6.02E+23", r"602 \cdot 10^{21}"], ["6.03e23", "6.02"]),
    (r"\frac{1}{2^{60}}", ["2^{-60}", "8.673617379884035e-19"], [r"\frac{1}{2^{61}}", "0", "8.7e-19"]),
    ("1 + 2^{-60}", [r"\frac{2^{60} + 1}{2^{60}}"], ["1 + 2^{-61}", "1"]),
    ("(10^{-400}, 1, 2)", ["(0.1^{400}, 1, 2)"], ["(10^{-401}, 1, 2)", "(0, 1, 2)"]),
    (r"10^{-200} \pi x", [r"\pi x / 10^{200}"], [r"10^{-201} \pi x"]),
    (r"\frac{1}{3}", [r"0.\overline{3}", "0.3333333333333333"], ["0.3", "0.33", "1", "3"]),
    ("0.30000000000000004", ["0.3"], ["0.31"]),
    ("1234567890123.5", ["2469135780247/2"], ["1234567890123.6"]),
    ("9^{9^{9}}", ["9^{9^9}"], ["9", "9^{9^{8}}"]),
    (r"\text{(C)}", ["C", "(C)"], ["B"]),
    ("no solution", [r"\text{No solution}"], ["0", r"\text{one solution}"]),
]


@pytest.mark.parametrize(("reference", "right", "wrong"), ANSWERS)
def test_answers_are_compared_whole(reference, right, wrong):
    kept = [answer for answer in (*right, *wrong) if not math_fault(rf"So $\boxed{{{answer}}}$.", reference)]
    assert kept == right
    # Either side may be the one that is boxed.
    kept = [answer for answer in (*right, *wrong) if not math_fault(f"The answer is {reference}.", f"${answer}$")]
    assert kept == right


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (r"The roots are $\boxed{2}$ and $\boxed{5}$.", "5, 2", ["5", r"$\boxed{9}$ and $\boxed{5}$"]),
        ("<answer>3</answer> or <answer>4</answer>", "3, 4", ["4"]),
        (r"Least: $\boxed{2}$. Most: $\boxed{5}$.", "2, 5", [r"Least: $\boxed{1}$. Most: $\boxed{5}$."]),
        ("(a) \\boxed{2}.\n(b) \\boxed{5}.", "2, 5", ["5", "(a) \\boxed{5}.\n(b) \\boxed{2}."]),
        (r"$x = \boxed{2}$, $y = \boxed{5}$", "x = 2, y = 5", ["x = 5, y = 2"]),
        (r"One box has $\boxed{6}$. So three have $\boxed{18}$.", "18", ["6"]),
        (r"\boxed{18}, wait, it is \boxed{19}", "19", ["18", "18, 19"]),
        (r"\boxed{7}, that is, \boxed{7}. This answer is correct.", "7", ["77"]),
        (r"It is $\boxed{5}$ mg in all.", "5 milligrams", ["5 Mg", "5 kg"]),
        (r"It is $\boxed{5}$ µm.", "5 microns", ["5 m", "5 mm"]),
        (r"So $v = \boxed{5}\,\text{m/s}^2$.", "5 m/s^2", ["5 m/s"]),
        (r"$\boxed{3}$ hours a day, that is, $\boxed{3}$.", "3 hours per day", ["3 days"]),
        (r"It is $\boxed{5}$ million.", "5000000", ["5"]),
        (r"<think>\boxed{3}?</think> <answer>4</answer>", "4", ["3"]),
        ("<answer>\n\\boxed{\\frac12}\n</answer>", "0.5", ["1", "2"]),
        ("<think>The answer is 3.</think>\nShe has 4 left.", "4", []),
        ("#### Step 1: multiply\n3*4=12\n#### Step 2: conclude\nThere are 12 apples.", "12", ["2"]),
        ("#### 1. Multiply\nThere are 12 apples.", "12", ["1"]),
        ("**Final Answer**\n\\[\nx = 12\n\\]", "12", ["1"]),
        ("The answers are:\n- 2\n- 5", "2, 5", ["2", "-2", "5"]),
        ("**Answer:** **18** eggs, because 9 * 2 is 18.", "18", ["9", "2"]),
        ("The answer is 12. I checked it 3 times.", "12", ["3"]),
        ("The answer is 12. Or 13.", "12, 13", ["12"]),
        ("Final Answer: The largest $n$ is 34.", "34", ["n"]),
        ("Answer: 2\n5", "2, 5", ["2"]),
        ("She had 3. Then, she has 18. That is all.", "18", ["3"]),
        (r"So $x = -\boxed{5}$.", "-5", ["5"]),
        (r"The answer is -\boxed{5}.", "-5", ["5"]),
        (r"$-\boxed{5}$", "-5", ["5"]),
        ("It is:\n- \\boxed{5}", "5", ["-5"]),
        (r"$\boxed{5} \text{ million}$", "5000000", ["5"]),
        ("The answer is 2,\n3 and\n4.", "2, 3, 4", ["2", "2, 3"]),
        ("The answer is 5. Wait, that is wrong.\nThe answer is 6.", "6", ["5"]),
        ("She pays $5 + $3 = $8 in all.", "8", ["5", "3"]),
        ("所以答案是：１８个。", "18", ["1"]),
    ],
)
def test_the_final_answer_is_found(solution, right, wrong):
    assert [reference for reference in (right, *wrong) if not math_fault(solution, reference)] == [right]


@pytest.mark.parametrize(
    "solution",
    [
        "<answer>12",
        r"\boxed{12} and \boxed{1",
        "3 * 4 = 12\n#### Step 12: conclude",
        "We have 12 eggs and then we need to",
    ],
)
def test_a_solution_that_breaks_off_has_no_answer(solution):
    assert math_fault(solution, "12")[0] == "no_answer"


@pytest.mark.parametrize(
    "solution",
    [
        r"<think>So \boxed{12}. Let me check that",
        "The answer is 12. Wait, that is wrong. It is 6.",
        "So \\boxed{12}.\n\nOops, I made a mistake: there are 13.",
    ],
)
def test_an_answer_in_unfinished_thinking_or_one_taken_back_is_none(solution):
    assert math_fault(solution, "12")[0] == "no_answer"


@needs_data
def test_every_label_of_the_gsm8k_solutions_is_agreed_with():
    agreed = [
        solution["is_correct"] == (math_fault(solution["solution"], row["ground_truth"]) is None)
        for row in benchmark("gsm8k_model_solutions")
        for solution in row.values()
        if isinstance(solution, dict)
    ]
    assert sum(agreed) == len(agreed) == 2640


@needs_data
@pytest.mark.slow
def test_no_changed_digit_of_a_math_answer_goes_unnoticed():
    for row in benchmark("math500"):
        answer = final_answer(row["solution"], every_box=True)
        assert not math_fault(row["solution"], answer.strip("$"))
        for digit in list(re.finditer("[1-8]", answer))[:2]:
            changed = f"{answer[: digit.start()]}{int(digit[0]) + 1}{answer[digit.end() :]}"
            assert math_fault(f"The answer is {changed}", row["solution"]), changed


@pytest.mark.parametrize(
    ("answer", "evidence", "found"),
    [
        ("5", "It fell to -5, by 3.5 or 5.2, for 5 million, at 5:30.", None),
        ("500", "1,500 came, and 500 left.", (16, 19)),
        ("1500 men", "Of 1,500 men", (3, 12)),
        ("35", "It is 3.5 long.", None),
        ("1/2", "Take 12.", None),
        ("-5 degrees", "It was 5 degrees.", None),
        ("−5 degrees", "It was -5 degrees.", (8, 17)),
        ("1918", "From 1914-1918.", (10, 14)),
        ("in 1918", "Not in 1914, but in 1918.", (17, 24)),
    ],
)
def test_a_qa_answer_is_no_part_of_another_number(answer, evidence, found):
    assert find_answer(answer, evidence) == found


@pytest.mark.parametrize("factor", [r"\sqrt{3}", r" \times 10^{-5}"])
def test_a_factor_after_the_box_belongs_to_the_answer(factor):
    solution = rf"So $\boxed{{2}}{factor}$."
    assert math_fault(solution, "2") and not math_fault(solution, f"2{factor}")


@pytest.mark.parametrize(
    ("answer", "evidence", "found"),
    [
        ("C++", "He wrote C and C#.", None),
        ("C#", "He wrote C, C++ and C#.", (20, 21)),
        ("5%", "There were 5 men.", None),
        ("5%", "Of 5 men, 5 percent came.", (10, 11)),
        ("$5", "It cost £5.", None),
        ("$5", "It cost 5 dollars.", (8, 9)),
        ("$5$", "There were 5 men.", (11, 12)),
    ],
)
def test_a_sign_of_a_qa_answer_stands_in_the_evidence_too(answer, evidence, found):
    assert find_answer(answer, evidence) == found


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("O(n)", "It takes O(n) time.", "It goes on."),
        ("a part", "It is a part.", "They are apart."),
        ("U.S.", "In the US", "Tell us."),
        ("toxic", "A toxic gas", "It is non-toxic."),
        ("can", "He can.", "He can't."),
        ("1990", "In 1990's election", "In the 1990s"),
        ("twenty", "A war of twenty years", "Of twenty-five men"),
        ("e-mail", "By email", "By mail"),
        ("well-known", "It is well known.", "It is known."),
        ("a < b", "If a<b.", "If a > b."),
        ("<5", "It is < 5.", "It is > 5."),
        ("C", "In C++ and C.", "In C++ and C#."),
    ],
)
def test_a_qa_answer_is_more_than_its_letters(answer, right, wrong):
    assert find_answer(answer, right)
    assert not find_answer(answer, wrong)
