# The words that stock question stems are made of, by language. None of them names a subject.
#   pointing: refers to a passage or to choices.   asking: marks a question or an instruction.   other: the rest.
#   endings: may follow any of the words.
english:
  endings: s es d ed ing ly
  pointing: >
    following above below passage paragraph excerpt argument option choice author writer speaker narrator
    underlined preceding foregoing
  asking: >
    which what who whom why how where when choose select pick identify mark answer read complete fill statement
  other: >
    a about absolutely accept acceptable accomplish according account accurate achieve acknowledge action actual add
    additional address adequate advance advice advise after against agree aim all allow already also alternative
    although always ambiguous among an analogous and another any anything apparent appear applicable applies apply
    approach appropriate apt are argue arguing arrange arrangement article as ask aspect assertion assess associated
    assume assuming assumption at attempt attitude attribute author avoid background based basis be because been before
    begin beginning being believe belong beside best better between blank bold boldface boldfaced both brief but by
    calculate call can cannot capture care careful case cast category cause central certain challenge characteristic
    characterization characterize chief choosing chronological cite claim clarifies clarify classified clear clinical
    close closest code combination come comment committed common compare comparison compatible completing completion
    compute concept concern concise conclude conclusion condition confirm confirmatory conflict conform connection
    consequence consider consideration consistent constitute contain content contention context continuation contradict
    contribute convention conversation convey convincing correct could count counter credible critical criticism
    criticize data debate decide deduce deduced deduction defend definite definition demonstrate depend depict derive
    describe description detail determine develop diagnosis diagnostic diagram dialogue did differ difference different
    directly disagree discrepancy discuss dispute distinguish do document does doubt draw drawn due during each effect
    effective either element emphasize employ end english entail entire equal equation equivalent error especially essay
    establish estimate evaluate evaluating even event ever every evidence exact exam examination example except exhibit
    expect experiment explain explanation express expression extent extract fact factor fail false feel fifth figure
    final find finding first fit five flaw focus follow for found four fourth from full function further gap general
    generalization give given go goal good got grammatical graph greatest ground had hand happen has have he help hence
    her here his hold however hypothesis i idea identical if ii iii illustrate illustration image imaging immediate
    implication implied implies imply important improve in inaccurate include incompatible inconsistent incorrect
    indicate indicated infer inference inferred information informed initial instance instruction intend interpretation
    intervention into introduce introduction invalid investigation involve irrelevant is issue it item its iv java just
    justification justified justifies justify kind kindly know labeled laboratory larger last later lead learn least
    legitimate less letter like likelihood line list listed logical made main make making man management many match may
    me mean meaning meant mechanism mention message method might missing mistake mistaken more most much must name
    nearly necessary need neither never next no none nor not number object objection observation observe obtain occur
    odd of offer often on once one only opening opinion oppose opposite or order organization other ought our out
    outcome output over overall own pair paradox parallel paraphrase part particular patient pattern people perspective
    pharmacotherapy phrase picture plan plausible play please point position possibility possible possibly precise
    predict prediction premise present presentation presuppose presupposition previous primarily primary principle print
    probability probable probably problem procedure proceed program proper proposal propose proposition prove provide
    purpose put python qualifies question questionable quote rather reach reader reading really reason reasonable
    reasonably recommend recommendation reconcile refer reflect refute regard regardless reject relate relationship
    relevant relies rely remain remark replace reply report represent require resolve respond response restate
    restatement result reveal revise revision rewrite right role s said same satisfies satisfy say scenario second
    section see seem selection sense sentence sequence series serious serve set several she should show shown shows
    significant similar simplify since single situation snippet so solve some sometimes sound specific standard start
    state step still story strategy strengthen strong strongest structure structured student studies study subject such
    sufficient suggest suitable summarise summarize summary supplied support suppose sure symptom table take taken talk
    technique tell term test text than that the their them theme then therapy there therefore these thesis they thing
    think third this those thought three through thus title to together told tone topic toward translate treat treatment
    true truth try trying two type typical unclear under underlying undermine understand understood unless unlikely
    untrue up upon us use useful using usual valid value variable version view viewpoint vulnerable want warranted was
    way we weaken well were whether while whole whose will with within without woman word work worst would write written
    wrong x yes you your
chinese:
  pointing: >
    下列 以下 下面 下述 上述 上面 以上 上文 本文 文中 文章 短文 原文 这段 本段 材料 选项 说法 表述 叙述 论证 作者 划线 画线 横线 加点
    下列 選項 說法 敘述 論證 這段
  asking: 哪 哪个 哪些 哪一 哪项 什么 何者 请 选择 选出 如何 哪個 哪項 什麼 請 選擇 選出
  other: >
    的 是 不 中 一 项 个 种 句 组 条 各 有 为 最 能 在 对 与 和 了 地 这 该 此 其 从 由 于 出 可 应 题 段 文 者 处 则 也 都 没 无 四 几 真 假
    正确 错误 准确 恰当 合适 适合 合理 符合 相符 属于 关于 有关 根据 依据 按照 如果 能够 可以 可能 无法 必须 一定 应该 除了 支持 加强 削弱
    质疑 反驳 解释 说明 推出 推断 推论 得出 结论 观点 论点 论述 论断 描述 陈述 判断 理解 分析 概括 内容 意思 主要 主旨 中心 大意 标题 意在
    旨在 强调 表达 表明 假设 前提 有力 有效 文字 语句 句子 词语 成语 语病 填入 依次 使用 答案 问题 回答 阅读 信息 所给 给出 相关 最佳 诊断
    首先 考虑 患者 部分 项目 項 個 種 為 對 與 這 於 題 正確 錯誤 恰當 適當 屬於 關於 有關 根據 觀點 結論 內容
japanese:
  pointing: 次の 以下 下記 上記 本文 文章 記述 選択肢 筆者 下線部
  asking: どれ どの 何 選べ 選び 選んで 答え
  other: >
    の は を に が と で か も て な 中 うち から もの こと として について に関する 最も 正しい 誤って 誤り いる ある ない 適切 適当 内容
    説明 一つ ひとつ 合う 合って なさい ください です ます 文
korean:
  pointing: 다음 윗글 윗글의 윗글에 글의 보기
  asking: 것은 무엇인가 무엇인가요 고르시오
  other: 중 가장 대한 내용 내용과 내용으로 설명으로 옳은 옳지 적절한 적절하지 일치하는 일치하지 않은 않는 것을 알맞은
german:
  endings: e en er es em n
  pointing: folgend obig nachstehend aussage text textes abschnitt argument antwort option autor
  asking: welch was wie wähle
  other: >
    als am an auf aus best beschreibt das dem den der des die dies diagnose ehest ein falsch für im in ist kann korrekt laut
    meist nicht richtig sich sie sind stützt trifft treffen über und von wahr wahrscheinlichst wenn zu zum zur zutreffend
spanish:
  endings: s es
  pointing: siguiente anterior afirmación enunciado declaración opción texto pasaje argumento autor
  asking: cuál qué cómo elige elija seleccione
  other: >
    a acuerdo al cierta cierto con correcta correcto de del describe diagnóstico el en es esta este excepto falsa falso idea
    incorrecta incorrecto la lo más mejor no para principal probable puede respuesta se según si sobre son toda un una
    verdadera verdadero y
french:
  endings: e s es
  pointing: suivant dessus dessous affirmation proposition énoncé texte passage argument auteur
  asking: quel quelle laquelle lequel lesquelles lesquels que choisissez
  other: >
    à après au ce celle ces ci correct d dans de décrit des diagnostic du en est elle exact fausse faux idée incorrect l la
    le mieux n ne parmi pas plus principal probable qui réponse selon sont sur un vrai
italian:
  pointing: seguente seguenti affermazione affermazioni opzioni testo brano autore
  asking: quale quali che scegli
  other: base corretta corretto del della delle di è errata falsa fra il in la le meglio non più risposta secondo sono tra vera
portuguese:
  endings: s
  pointing: seguinte seguir abaixo acima afirmação afirmações afirmativa alternativa opção opções texto autor
  asking: qual quais que assinale
  other: a acordo base com correta correto da de do é em está falsa incorreta melhor na não no o são sobre verdadeira
russian:
  pointing: >
    следующих следующего перечисленных перечисленного приведенных ниже выше утверждений утверждение вариантов вариант текста
    тексте тексту автор автора
  asking: какое какой какая какие что выберите укажите
  other: >
    в верно верное верным верны всего из лучше на наиболее не неверно неверным о ответ ответа по правильный правильным согласно
    соответствует содержанию является являются
arabic:
  pointing: التالية التالي الآتية الآتي يلي العبارات الخيارات النص الفقرة
  asking: أي ما ماذا اختر
  other: من مما في عن على هي هو غير ليس ليست صحيح صحيحة الصحيحة خاطئة الإجابة يعد تعد يعتبر تعتبر أفضل بشكل يصف
hindi:
  pointing: निम्नलिखित निम्न नीचे उपरोक्त कथन कथनों विकल्प विकल्पों गद्यांश
  asking: कौन क्या किस चुनें
  other: में से सा सी है हैं सही गलत सत्य असत्य नहीं एक का की के को लिए बारे दिए गए सबसे उपयुक्त उत्तर अनुसार
