BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE files (
	tenant VARCHAR(64) NOT NULL, 
	sha256 VARCHAR(64) NOT NULL, 
	size BIGINT NOT NULL, 
	is_awaited BOOLEAN NOT NULL, 
	due_at DATETIME, 
	removing_until DATETIME, 
	CONSTRAINT pk_files PRIMARY KEY (tenant, sha256)
);
INSERT INTO "files" VALUES('default','d0a992d6c226cb39ea718bfa7418dcbdc009d0882a190485cb3b87d6c4bc7d49',300,0,'2026-12-30 10:15:14.079414',NULL);
INSERT INTO "files" VALUES('default','bbf60fa5b3e4fb01024f671ee303a32c770df3ac93b54d7fc3ed0efd4b7f9cfb',17720,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','65f093f4c3b6bdcbb6bf93986e74fa37a5848ebd3b1267190ff40c8c7f31764c',1588,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','d0848016707619f884238d303a18b6d9c905bea530366839d0143002236aff13',1728,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','b002143f500c57069bea848a0734ed18c74480a6e3594c497ee788676bd9caab',932,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','ac01296c338fa4d14672ad6cfeb34f691e4167533de78e8b2684d2e7d4eee74d',3108,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','e3741e4690f2d1c81eaa63729d36bf2a85862fbcb0fbd1e597d45177cb14cd15',8043,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','e7742f6dc96fdeca734f8017147d4ea4faa70c7c5610e275d2fd92543bc015a2',10779,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','65aae73554866f60e697b020a10959e8c66c1ddcdedf74704c1fb44a2ea0a904',993,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','8b52c5c7bb386396024447684fb3431d3ddd6a04b3dd991a90473fb3dd9ec90b',150,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','b4ec66ff7c0c038098c9b00b29df199cc69777aa03a7e6798ed675db5b6a350c',3892,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','0ff6ba52728be242a6a273a03399d60e61eefe419b22050bfc7f381374c99ac5',1504,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','2d73d9b38c103cf1bc3536d433eb965d6ff2c82fd505bf96548cbaba4e9eea9c',5305,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','558a8c88069c661275a84baf45e6610d0a06a2eeea1e16f08b90aeb7fa72067a',856,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','44a0ba9730aa3539b7da75cf6e52c735a6f88abfd3a62d603c4ff5bdd1a56924',204800,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','b9914e71d7970851d6491d12a3400424b815a43b8d7330ede58f36734104170a',4224,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','6db55c7a5351c9cfccaaff755c7cace8b88c42701a2ef17e2e4068b451e6e0a2',583,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','43352f0b1dac2f3d99ed1a1c396ebb71400fb1ad230b6036dc099d3545fc23fe',1547,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','05e545cd9f8404453f2c77a46da60cf734d93c972c94982469d08a3b68a25d88',2873,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','e46420150b8b4d9f69ead73a0235c6c941c350a001efbe8c286acff36a361a81',31880,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','fa399e94de2f47ae7498e72f385e8719e9e0b9f7280fbc11dbd9e07eee413c27',6326,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','5fc38036783fa007a9b4dbdba7e39a06c5b573d40da14e15a1bcefa27ebffe9f',17231,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','6e0962e8b7b8bc140dbe5c8c5ef9faa7bef9b6929420ac584eb550e877cd104f',11251,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','43b92bcc34a27143fd55998f9918c646fed5f349dcf4130bbf78651803c27190',11646,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','076d0bffcbd2ced3fd58abe646fec0d7ba7d181aeef44182b69b34292a7d2041',6832,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','2cc8a2a2564ae645a797bb50212e848d294cb947e47192af40642d67b3ca899c',2608,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','ce8202b69c028a67026ed3f57cf512c8326bd984af9a4ee75c4109d8addfe1f2',3633,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','e388f43098cdeffc910e84394aa6b4d8142c78dfc35a5f4c01acf18bcc67d96d',904,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','5f3ac7345eab0dbcf0f580f443191d228a6b71b1280caab5e9fd1a5777a1b8ac',5646,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','9d98d86975b4efd4f0b9ad633d2f1270766c299d9f001cdb90dd4aa9f8393542',4941,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','4ba116a740868ae35b182559637dce4da25cffc74005f6573f0fccab5001d113',3936,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('default','30dfec187c2f3dc8599a92838690b2313a6763ec198e627af98eee0ea6c1e57c',3239,0,'2026-12-30 10:15:02.033371',NULL);
INSERT INTO "files" VALUES('search','d0a992d6c226cb39ea718bfa7418dcbdc009d0882a190485cb3b87d6c4bc7d49',300,0,'2026-12-30 10:15:14.302928',NULL);
INSERT INTO "files" VALUES('search','af73795d299f14cc548be81c02610fca955b216e66d6d41053f01ea0c22ae657',4088,0,'2026-12-30 10:15:05.306417',NULL);
INSERT INTO "files" VALUES('search','364b4b9bc43cc9895ec45ab7c3052b322dc1846b7c5f5354a049c01db8cbef9e',2835,0,'2026-12-30 10:15:08.831116',NULL);
CREATE TABLE job_files (
	job_id VARCHAR(32) NOT NULL, 
	role VARCHAR(16) NOT NULL, 
	name TEXT NOT NULL, 
	sha256 VARCHAR(64) NOT NULL, 
	size BIGINT NOT NULL, 
	CONSTRAINT pk_job_files PRIMARY KEY (job_id, role, name), 
	CONSTRAINT fk_job_files_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','model','model.onnx','d0a992d6c226cb39ea718bfa7418dcbdc009d0882a190485cb3b87d6c4bc7d49',300);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','__init__.py','8b52c5c7bb386396024447684fb3431d3ddd6a04b3dd991a90473fb3dd9ec90b',150);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','libmodel.so','e46420150b8b4d9f69ead73a0235c6c941c350a001efbe8c286acff36a361a81',31880);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','manifest.json','9d98d86975b4efd4f0b9ad633d2f1270766c299d9f001cdb90dd4aa9f8393542',4941);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','model.h','fa399e94de2f47ae7498e72f385e8719e9e0b9f7280fbc11dbd9e07eee413c27',6326);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','model.py','5fc38036783fa007a9b4dbdba7e39a06c5b573d40da14e15a1bcefa27ebffe9f',17231);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','placement.json','b4ec66ff7c0c038098c9b00b29df199cc69777aa03a7e6798ed675db5b6a350c',3892);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','selftest','bbf60fa5b3e4fb01024f671ee303a32c770df3ac93b54d7fc3ed0efd4b7f9cfb',17720);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','selftest.bin','558a8c88069c661275a84baf45e6610d0a06a2eeea1e16f08b90aeb7fa72067a',856);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/CMakeLists.txt','2cc8a2a2564ae645a797bb50212e848d294cb947e47192af40642d67b3ca899c',2608);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/Makefile','65f093f4c3b6bdcbb6bf93986e74fa37a5848ebd3b1267190ff40c8c7f31764c',1588);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/helpers.h','5f3ac7345eab0dbcf0f580f443191d228a6b71b1280caab5e9fd1a5777a1b8ac',5646);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/kernels0.c','e7742f6dc96fdeca734f8017147d4ea4faa70c7c5610e275d2fd92543bc015a2',10779);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/kiln_build.h','6db55c7a5351c9cfccaaff755c7cace8b88c42701a2ef17e2e4068b451e6e0a2',583);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/program.c','43352f0b1dac2f3d99ed1a1c396ebb71400fb1ad230b6036dc099d3545fc23fe',1547);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/api.c','43b92bcc34a27143fd55998f9918c646fed5f349dcf4130bbf78651803c27190',11646);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/cpu.c','4ba116a740868ae35b182559637dce4da25cffc74005f6573f0fccab5001d113',3936);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/cpu_count.c','30dfec187c2f3dc8599a92838690b2313a6763ec198e627af98eee0ea6c1e57c',3239);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/error.c','0ff6ba52728be242a6a273a03399d60e61eefe419b22050bfc7f381374c99ac5',1504);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/exports.c','05e545cd9f8404453f2c77a46da60cf734d93c972c94982469d08a3b68a25d88',2873);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/kiln_backend.h','d0848016707619f884238d303a18b6d9c905bea530366839d0143002236aff13',1728);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/kiln_program.h','ce8202b69c028a67026ed3f57cf512c8326bd984af9a4ee75c4109d8addfe1f2',3633);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/kiln_runtime.h','076d0bffcbd2ced3fd58abe646fec0d7ba7d181aeef44182b69b34292a7d2041',6832);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/kiln_types.h','ac01296c338fa4d14672ad6cfeb34f691e4167533de78e8b2684d2e7d4eee74d',3108);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/pool.c','6e0962e8b7b8bc140dbe5c8c5ef9faa7bef9b6929420ac584eb550e877cd104f',11251);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/profile.c','b002143f500c57069bea848a0734ed18c74480a6e3594c497ee788676bd9caab',932);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/routines.c','65aae73554866f60e697b020a10959e8c66c1ddcdedf74704c1fb44a2ea0a904',993);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/tensors.c','e3741e4690f2d1c81eaa63729d36bf2a85862fbcb0fbd1e597d45177cb14cd15',8043);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','src/runtime/weights.c','2d73d9b38c103cf1bc3536d433eb965d6ff2c82fd505bf96548cbaba4e9eea9c',5305);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','verification.json','e388f43098cdeffc910e84394aa6b4d8142c78dfc35a5f4c01acf18bcc67d96d',904);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','weights.bin','b9914e71d7970851d6491d12a3400424b815a43b8d7330ede58f36734104170a',4224);
INSERT INTO "job_files" VALUES('69ac41ee23d1dbc4','artifact','bundle.tar','44a0ba9730aa3539b7da75cf6e52c735a6f88abfd3a62d603c4ff5bdd1a56924',204800);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','model','model.onnx','d0a992d6c226cb39ea718bfa7418dcbdc009d0882a190485cb3b87d6c4bc7d49',300);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','__init__.py','8b52c5c7bb386396024447684fb3431d3ddd6a04b3dd991a90473fb3dd9ec90b',150);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','bundle.tar','44a0ba9730aa3539b7da75cf6e52c735a6f88abfd3a62d603c4ff5bdd1a56924',204800);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','libmodel.so','e46420150b8b4d9f69ead73a0235c6c941c350a001efbe8c286acff36a361a81',31880);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','manifest.json','9d98d86975b4efd4f0b9ad633d2f1270766c299d9f001cdb90dd4aa9f8393542',4941);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','model.h','fa399e94de2f47ae7498e72f385e8719e9e0b9f7280fbc11dbd9e07eee413c27',6326);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','model.py','5fc38036783fa007a9b4dbdba7e39a06c5b573d40da14e15a1bcefa27ebffe9f',17231);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','placement.json','b4ec66ff7c0c038098c9b00b29df199cc69777aa03a7e6798ed675db5b6a350c',3892);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','selftest','bbf60fa5b3e4fb01024f671ee303a32c770df3ac93b54d7fc3ed0efd4b7f9cfb',17720);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','selftest.bin','558a8c88069c661275a84baf45e6610d0a06a2eeea1e16f08b90aeb7fa72067a',856);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/CMakeLists.txt','2cc8a2a2564ae645a797bb50212e848d294cb947e47192af40642d67b3ca899c',2608);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/Makefile','65f093f4c3b6bdcbb6bf93986e74fa37a5848ebd3b1267190ff40c8c7f31764c',1588);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/helpers.h','5f3ac7345eab0dbcf0f580f443191d228a6b71b1280caab5e9fd1a5777a1b8ac',5646);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/kernels0.c','e7742f6dc96fdeca734f8017147d4ea4faa70c7c5610e275d2fd92543bc015a2',10779);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/kiln_build.h','6db55c7a5351c9cfccaaff755c7cace8b88c42701a2ef17e2e4068b451e6e0a2',583);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/program.c','43352f0b1dac2f3d99ed1a1c396ebb71400fb1ad230b6036dc099d3545fc23fe',1547);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/api.c','43b92bcc34a27143fd55998f9918c646fed5f349dcf4130bbf78651803c27190',11646);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/cpu.c','4ba116a740868ae35b182559637dce4da25cffc74005f6573f0fccab5001d113',3936);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/cpu_count.c','30dfec187c2f3dc8599a92838690b2313a6763ec198e627af98eee0ea6c1e57c',3239);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/error.c','0ff6ba52728be242a6a273a03399d60e61eefe419b22050bfc7f381374c99ac5',1504);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/exports.c','05e545cd9f8404453f2c77a46da60cf734d93c972c94982469d08a3b68a25d88',2873);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/kiln_backend.h','d0848016707619f884238d303a18b6d9c905bea530366839d0143002236aff13',1728);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/kiln_program.h','ce8202b69c028a67026ed3f57cf512c8326bd984af9a4ee75c4109d8addfe1f2',3633);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/kiln_runtime.h','076d0bffcbd2ced3fd58abe646fec0d7ba7d181aeef44182b69b34292a7d2041',6832);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/kiln_types.h','ac01296c338fa4d14672ad6cfeb34f691e4167533de78e8b2684d2e7d4eee74d',3108);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/pool.c','6e0962e8b7b8bc140dbe5c8c5ef9faa7bef9b6929420ac584eb550e877cd104f',11251);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/profile.c','b002143f500c57069bea848a0734ed18c74480a6e3594c497ee788676bd9caab',932);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/routines.c','65aae73554866f60e697b020a10959e8c66c1ddcdedf74704c1fb44a2ea0a904',993);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/tensors.c','e3741e4690f2d1c81eaa63729d36bf2a85862fbcb0fbd1e597d45177cb14cd15',8043);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','src/runtime/weights.c','2d73d9b38c103cf1bc3536d433eb965d6ff2c82fd505bf96548cbaba4e9eea9c',5305);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','verification.json','e388f43098cdeffc910e84394aa6b4d8142c78dfc35a5f4c01acf18bcc67d96d',904);
INSERT INTO "job_files" VALUES('2b0ff185d2f64b56','artifact','weights.bin','b9914e71d7970851d6491d12a3400424b815a43b8d7330ede58f36734104170a',4224);
INSERT INTO "job_files" VALUES('dc12373fd49e6ee1','model','model.onnx','d0a992d6c226cb39ea718bfa7418dcbdc009d0882a190485cb3b87d6c4bc7d49',300);
INSERT INTO "job_files" VALUES('dc12373fd49e6ee1','artifact','placement.json','af73795d299f14cc548be81c02610fca955b216e66d6d41053f01ea0c22ae657',4088);
INSERT INTO "job_files" VALUES('f08896cb58c963d1','model','model.onnx','d0a992d6c226cb39ea718bfa7418dcbdc009d0882a190485cb3b87d6c4bc7d49',300);
INSERT INTO "job_files" VALUES('f08896cb58c963d1','artifact','placement.json','364b4b9bc43cc9895ec45ab7c3052b322dc1846b7c5f5354a049c01db8cbef9e',2835);
INSERT INTO "job_files" VALUES('4d4f51080d91fc79','model','model.onnx','d0a992d6c226cb39ea718bfa7418dcbdc009d0882a190485cb3b87d6c4bc7d49',300);
INSERT INTO "job_files" VALUES('371ba18a94d2e9a7','model','model.onnx','d0a992d6c226cb39ea718bfa7418dcbdc009d0882a190485cb3b87d6c4bc7d49',300);
CREATE TABLE "job_labels" (
	job_id VARCHAR(32) NOT NULL, 
	"key" TEXT NOT NULL, 
	value TEXT NOT NULL, 
	tenant VARCHAR(64) NOT NULL, 
	created_at DATETIME NOT NULL, 
	CONSTRAINT pk_job_labels PRIMARY KEY (job_id, "key"), 
	CONSTRAINT fk_job_labels_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "job_labels" VALUES('69ac41ee23d1dbc4','case','compiled','default','2026-12-30 09:14:56.245222');
INSERT INTO "job_labels" VALUES('69ac41ee23d1dbc4','model','tiny.onnx','default','2026-12-30 09:14:56.245222');
INSERT INTO "job_labels" VALUES('2b0ff185d2f64b56','case','cached','default','2026-12-30 09:15:02.352968');
INSERT INTO "job_labels" VALUES('dc12373fd49e6ee1','case','planned','search','2026-12-30 09:15:02.474576');
INSERT INTO "job_labels" VALUES('f08896cb58c963d1','case','failed','search','2026-12-30 09:15:05.462568');
INSERT INTO "job_labels" VALUES('4d4f51080d91fc79','case','cancelled','default','2026-12-30 09:15:14.100999');
INSERT INTO "job_labels" VALUES('371ba18a94d2e9a7','case','queued','search','2026-12-30 09:15:14.325287');
CREATE TABLE job_logs (
	id INTEGER NOT NULL, 
	job_id VARCHAR(32) NOT NULL, 
	attempt INTEGER NOT NULL, 
	at DATETIME NOT NULL, 
	level VARCHAR(16) NOT NULL, 
	message TEXT NOT NULL, 
	CONSTRAINT pk_job_logs PRIMARY KEY (id), 
	CONSTRAINT fk_job_logs_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "job_logs" VALUES(1,'69ac41ee23d1dbc4',1,'2026-12-30 09:14:58.892767','INFO','Attempt 1 began on vm:27275.');
INSERT INTO "job_logs" VALUES(2,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:00.748101','INFO','Stage: import');
INSERT INTO "job_logs" VALUES(3,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:00.748110','INFO','Imported 4 nodes as 3 calls.');
INSERT INTO "job_logs" VALUES(4,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:00.748111','INFO','Stage: place');
INSERT INTO "job_logs" VALUES(5,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:00.748112','INFO','Stage: lower');
INSERT INTO "job_logs" VALUES(6,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:00.864226','INFO','Lowered 1 regions to 2 kernels.');
INSERT INTO "job_logs" VALUES(7,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:00.864240','INFO','Stage: build');
INSERT INTO "job_logs" VALUES(8,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:01.494504','INFO','Stage: verify');
INSERT INTO "job_logs" VALUES(9,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:01.494514','INFO','Verification: passed.');
INSERT INTO "job_logs" VALUES(10,'69ac41ee23d1dbc4',1,'2026-12-30 09:15:02.170117','INFO','Succeeded.');
INSERT INTO "job_logs" VALUES(11,'2b0ff185d2f64b56',0,'2026-12-30 09:15:02.370263','INFO','The result is that of job 69ac41ee23d1dbc4, which asked for the same.');
INSERT INTO "job_logs" VALUES(12,'2b0ff185d2f64b56',0,'2026-12-30 09:15:02.370276','INFO','Succeeded.');
INSERT INTO "job_logs" VALUES(13,'dc12373fd49e6ee1',1,'2026-12-30 09:15:02.601793','INFO','Attempt 1 began on vm:27275.');
INSERT INTO "job_logs" VALUES(14,'dc12373fd49e6ee1',1,'2026-12-30 09:15:04.662780','INFO','Stage: import');
INSERT INTO "job_logs" VALUES(15,'dc12373fd49e6ee1',1,'2026-12-30 09:15:04.662788','INFO','Imported 4 nodes as 3 calls.');
INSERT INTO "job_logs" VALUES(16,'dc12373fd49e6ee1',1,'2026-12-30 09:15:04.662789','INFO','Stage: place');
INSERT INTO "job_logs" VALUES(17,'dc12373fd49e6ee1',1,'2026-12-30 09:15:05.359274','INFO','Succeeded.');
INSERT INTO "job_logs" VALUES(18,'f08896cb58c963d1',1,'2026-12-30 09:15:05.684734','INFO','Attempt 1 began on vm:27275.');
INSERT INTO "job_logs" VALUES(19,'f08896cb58c963d1',1,'2026-12-30 09:15:08.140350','INFO','Stage: import');
INSERT INTO "job_logs" VALUES(20,'f08896cb58c963d1',1,'2026-12-30 09:15:08.140360','INFO','Imported 4 nodes as 3 calls.');
INSERT INTO "job_logs" VALUES(21,'f08896cb58c963d1',1,'2026-12-30 09:15:08.140361','INFO','Stage: place');
INSERT INTO "job_logs" VALUES(22,'f08896cb58c963d1',1,'2026-12-30 09:15:08.875240','ERROR','Failed with gate_failed: require.min_offload is 1.0, but 0.0% of the FLOPs are outside native.');
INSERT INTO "job_logs" VALUES(23,'4d4f51080d91fc79',0,'2026-12-30 09:15:14.271420','INFO','Cancelled.');
CREATE TABLE job_webhooks (
	job_id VARCHAR(32) NOT NULL, 
	url TEXT NOT NULL, 
	status VARCHAR(16) NOT NULL, 
	attempts INTEGER NOT NULL, 
	due_at DATETIME, 
	CONSTRAINT pk_job_webhooks PRIMARY KEY (job_id), 
	CONSTRAINT fk_job_webhooks_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE TABLE jobs (
	id VARCHAR(32) NOT NULL, 
	tenant VARCHAR(64) NOT NULL, 
	status VARCHAR(16) NOT NULL, 
	stage TEXT, 
	progress DOUBLE NOT NULL, 
	attempts INTEGER NOT NULL, 
	worker TEXT, 
	lease_expires_at DATETIME, 
	created_at DATETIME NOT NULL, 
	started_at DATETIME, 
	finished_at DATETIME, 
	spec JSON NOT NULL, 
	error JSON, 
	verification JSON, request VARCHAR(64), build VARCHAR(64), cached BOOLEAN DEFAULT 0 NOT NULL, needs TEXT DEFAULT '[]' NOT NULL, idempotency_key TEXT, 
	CONSTRAINT pk_jobs PRIMARY KEY (id)
);
INSERT INTO "jobs" VALUES('69ac41ee23d1dbc4','default','succeeded','done',1.0,1,'vm:27275',NULL,'2026-12-30 09:14:56.245222','2026-12-30 09:14:58.874950','2026-12-30 09:15:02.167697','{"target": {"kind": "cpu", "arch": "x86_64", "libc": "glibc", "features": ["cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"], "l1_bytes": 32768, "l2_bytes": 262144}, "name": "model", "dims": {"batch": {"min": 1, "max": 8, "typical": null}}, "shapes": {}, "constants": {}, "bounds": {}, "backends": [], "devices": {}, "default_device": "cpu", "on_device": [], "policy": "priority", "precision": "float32", "verify": {"rtol": null, "atol": null}, "require": {"min_offload": null, "max_copies": null, "max_memory_bytes": null, "verified": null}, "plan_only": false}',NULL,'{"format": 1, "status": "passed", "how": "native", "emulator": null, "reason": null, "node": null, "oracle": {"name": "onnxruntime", "version": "1.32.0", "note": null}, "inputs": "seeded", "precision": "float32", "tolerance": {"rtol": 0.001, "atol": 0.0001}, "outputs": [{"name": "y", "status": "passed", "reason": null, "max_abs_error": 2.9802322387695312e-08, "max_scaled_error": 6.624290637837047e-08}], "cases": [{"name": "typical", "dims": {"batch": 8}, "status": "passed", "reason": null}, {"name": "smallest", "dims": {"batch": 1}, "status": "passed", "reason": null}, {"name": "odd", "dims": {"batch": 3}, "status": "passed", "reason": null}]}','22b38b6cd71f1b8ddca0cdfe27638fb62c12fe7fcb899889873c0bf1e34946b2','feb148f5f9bafe36b5c219f07b55377da5e1fc9fbd115b4065c612b9738124e5',0,'[]',NULL);
INSERT INTO "jobs" VALUES('2b0ff185d2f64b56','default','succeeded','done',1.0,0,NULL,NULL,'2026-12-30 09:15:02.352968','2026-12-30 09:15:02.358601','2026-12-30 09:15:02.359483','{"target": {"kind": "cpu", "arch": "x86_64", "libc": "glibc", "features": ["cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"], "l1_bytes": 32768, "l2_bytes": 262144}, "name": "model", "dims": {"batch": {"min": 1, "max": 8, "typical": null}}, "shapes": {}, "constants": {}, "bounds": {}, "backends": [], "devices": {}, "default_device": "cpu", "on_device": [], "policy": "priority", "precision": "float32", "verify": {"rtol": null, "atol": null}, "require": {"min_offload": null, "max_copies": null, "max_memory_bytes": null, "verified": null}, "plan_only": false}',NULL,'{"format": 1, "status": "passed", "how": "native", "emulator": null, "reason": null, "node": null, "oracle": {"name": "onnxruntime", "version": "1.32.0", "note": null}, "inputs": "seeded", "precision": "float32", "tolerance": {"rtol": 0.001, "atol": 0.0001}, "outputs": [{"name": "y", "status": "passed", "reason": null, "max_abs_error": 2.9802322387695312e-08, "max_scaled_error": 6.624290637837047e-08}], "cases": [{"name": "typical", "dims": {"batch": 8}, "status": "passed", "reason": null}, {"name": "smallest", "dims": {"batch": 1}, "status": "passed", "reason": null}, {"name": "odd", "dims": {"batch": 3}, "status": "passed", "reason": null}]}','22b38b6cd71f1b8ddca0cdfe27638fb62c12fe7fcb899889873c0bf1e34946b2','feb148f5f9bafe36b5c219f07b55377da5e1fc9fbd115b4065c612b9738124e5',1,'[]','release-1');
INSERT INTO "jobs" VALUES('dc12373fd49e6ee1','search','succeeded','done',1.0,1,'vm:27275',NULL,'2026-12-30 09:15:02.474576','2026-12-30 09:15:02.594106','2026-12-30 09:15:05.357745','{"target": {"kind": "cpu", "arch": "x86_64", "libc": "glibc", "features": ["cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"], "l1_bytes": 32768, "l2_bytes": 262144}, "name": "model", "dims": {"batch": {"min": 1, "max": 8, "typical": null}}, "shapes": {}, "constants": {}, "bounds": {}, "backends": [], "devices": {"gpu": {"kind": "opencl", "index": 0, "max_threads": 256, "shared_bytes": 32768, "float64": true, "gflops": 5000.0, "memory_gb_per_second": 300.0, "copy_gb_per_second": 10.0}}, "default_device": "gpu", "on_device": [{"nodes": "softmax", "op": null, "tensor": null, "scope": null, "device": "cpu", "backend": null, "is_fixed": false}], "policy": "priority", "precision": "float32", "verify": {"rtol": null, "atol": null}, "require": {"min_offload": null, "max_copies": null, "max_memory_bytes": null, "verified": null}, "plan_only": true}',NULL,NULL,'f24cb08c51604201fc8b714d1db3c6a39eb733f56f7479fb9f0deeb745a48759','feb148f5f9bafe36b5c219f07b55377da5e1fc9fbd115b4065c612b9738124e5',0,'[]',NULL);
INSERT INTO "jobs" VALUES('f08896cb58c963d1','search','failed','place',0.2,1,'vm:27275',NULL,'2026-12-30 09:15:05.462568','2026-12-30 09:15:05.674217','2026-12-30 09:15:08.873713','{"target": {"kind": "cpu", "arch": "x86_64", "libc": "glibc", "features": ["cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"], "l1_bytes": 32768, "l2_bytes": 262144}, "name": "model", "dims": {"batch": {"min": 1, "max": 8, "typical": null}}, "shapes": {}, "constants": {}, "bounds": {}, "backends": [], "devices": {}, "default_device": "cpu", "on_device": [], "policy": "priority", "precision": "float32", "verify": {"rtol": null, "atol": null}, "require": {"min_offload": 1.0, "max_copies": null, "max_memory_bytes": null, "verified": null}, "plan_only": false}','{"type": "urn:tensorkiln:error:gate_failed", "title": "A requirement was missed", "code": "gate_failed", "detail": "require.min_offload is 1.0, but 0.0% of the FLOPs are outside native.", "gate": "min_offload", "required": 1.0, "found": 0.0}',NULL,'cc804b25591d1c8cf23d3443f0797f0ab3b47f4f83e5dbd2206e9aca407cbd4a','feb148f5f9bafe36b5c219f07b55377da5e1fc9fbd115b4065c612b9738124e5',0,'[]',NULL);
INSERT INTO "jobs" VALUES('4d4f51080d91fc79','default','cancelled',NULL,0.0,0,NULL,NULL,'2026-12-30 09:15:14.100999',NULL,'2026-12-30 09:15:14.268832','{"target": {"kind": "cpu", "arch": "x86_64", "libc": "glibc", "features": ["cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"], "l1_bytes": 32768, "l2_bytes": 262144}, "name": "model", "dims": {}, "shapes": {}, "constants": {}, "bounds": {}, "backends": [], "devices": {}, "default_device": "cpu", "on_device": [], "policy": "priority", "precision": "float32", "verify": {"rtol": null, "atol": null}, "require": {"min_offload": null, "max_copies": null, "max_memory_bytes": null, "verified": null}, "plan_only": false}',NULL,NULL,'790c5a0425ec054670b5629c7d7bf5113eba2e128479357700a2c88f8c786115',NULL,0,'[]',NULL);
INSERT INTO "jobs" VALUES('371ba18a94d2e9a7','search','queued',NULL,0.0,0,NULL,NULL,'2026-12-30 09:15:14.325287',NULL,NULL,'{"target": {"kind": "cpu", "arch": "x86_64", "libc": "glibc", "features": ["cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3"], "l1_bytes": 32768, "l2_bytes": 262144}, "name": "model", "dims": {"batch": {"min": 1, "max": 8, "typical": null}}, "shapes": {}, "constants": {}, "bounds": {}, "backends": [], "devices": {}, "default_device": "cpu", "on_device": [], "policy": "priority", "precision": "float32", "verify": {"rtol": null, "atol": null}, "require": {"min_offload": null, "max_copies": null, "max_memory_bytes": null, "verified": null}, "plan_only": false}',NULL,NULL,'22b38b6cd71f1b8ddca0cdfe27638fb62c12fe7fcb899889873c0bf1e34946b2',NULL,0,'[]',NULL);
CREATE TABLE tallies (
	tenant VARCHAR(64) NOT NULL, 
	name TEXT NOT NULL, 
	labels TEXT NOT NULL, 
	value DOUBLE NOT NULL, 
	CONSTRAINT pk_tallies PRIMARY KEY (tenant, name, labels)
);
INSERT INTO "tallies" VALUES('default','stage_bucket','["queue", "3"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_seconds','["queue"]',2.629728);
INSERT INTO "tallies" VALUES('default','ended','["succeeded", "", "false"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_bucket','["start", "3"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_seconds','["start"]',1.74854771700120181776e+00);
INSERT INTO "tallies" VALUES('default','stage_bucket','["import", "0.1"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_seconds','["import"]',6.46738899995398242026e-02);
INSERT INTO "tallies" VALUES('default','stage_bucket','["place", "0.1"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_seconds','["place"]',8.47911899836617521941e-03);
INSERT INTO "tallies" VALUES('default','stage_bucket','["lower", "0.1"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_seconds','["lower"]',8.71461179995094425976e-02);
INSERT INTO "tallies" VALUES('default','stage_bucket','["build", "1"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_seconds','["build"]',6.09084108000388368964e-01);
INSERT INTO "tallies" VALUES('default','stage_bucket','["verify", "1"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_seconds','["verify"]',5.97467073002917459234e-01);
INSERT INTO "tallies" VALUES('default','stage_bucket','["store", "0.3"]',1.0);
INSERT INTO "tallies" VALUES('default','stage_seconds','["store"]',1.35347268998884828761e-01);
INSERT INTO "tallies" VALUES('default','ended','["succeeded", "", "true"]',1.0);
INSERT INTO "tallies" VALUES('search','stage_bucket','["queue", "0.3"]',2.0);
INSERT INTO "tallies" VALUES('search','stage_seconds','["queue"]',0.331179);
INSERT INTO "tallies" VALUES('search','ended','["succeeded", "", "false"]',1.0);
INSERT INTO "tallies" VALUES('search','stage_bucket','["start", "3"]',2.0);
INSERT INTO "tallies" VALUES('search','stage_seconds','["start"]',4.3225305960004334338e+00);
INSERT INTO "tallies" VALUES('search','stage_bucket','["import", "0.1"]',2.0);
INSERT INTO "tallies" VALUES('search','stage_seconds','["import"]',1.39189713001542259007e-01);
INSERT INTO "tallies" VALUES('search','stage_bucket','["place", "1"]',2.0);
INSERT INTO "tallies" VALUES('search','stage_seconds','["place"]',1.33811603499998454935e+00);
INSERT INTO "tallies" VALUES('search','stage_bucket','["store", "0.1"]',2.0);
INSERT INTO "tallies" VALUES('search','stage_seconds','["store"]',1.10185611996712395921e-01);
INSERT INTO "tallies" VALUES('search','ended','["failed", "gate_failed", "false"]',1.0);
INSERT INTO "tallies" VALUES('default','ended','["cancelled", "", "false"]',1.0);
CREATE TABLE tenants (
	name VARCHAR(64) NOT NULL, 
	stored_bytes BIGINT NOT NULL, 
	served_at DATETIME, 
	webhook_secret TEXT, 
	CONSTRAINT pk_tenants PRIMARY KEY (name)
);
INSERT INTO "tenants" VALUES('default',380998,'2026-12-30 09:14:58.874950','whsec_ZGVmYXVsdA==');
INSERT INTO "tenants" VALUES('search',7223,'2026-12-30 09:15:05.674217','whsec_c2VhcmNo');
CREATE TABLE tokens (
	id VARCHAR(16) NOT NULL, 
	sha256 VARCHAR(64) NOT NULL, 
	tenant VARCHAR(64) NOT NULL, 
	name TEXT NOT NULL, 
	is_operator BOOLEAN NOT NULL, 
	created_at DATETIME NOT NULL, 
	revoked_at DATETIME, 
	CONSTRAINT pk_tokens PRIMARY KEY (id)
);
INSERT INTO "tokens" VALUES('23d8f7154e17','80e858c67d015fc71729025fdec86c297b13868cf32ed27ca592c68dc52536ba','default','',0,'2026-12-30 09:14:49.301271',NULL);
INSERT INTO "tokens" VALUES('e5261083e044','05e09e935cfd091fb6dfa2423207a2eac421829a512d20ba6f17a9b368235e9e','search','',0,'2026-12-30 09:14:51.784653',NULL);
CREATE TABLE workers (
	name TEXT NOT NULL, 
	build VARCHAR(64) NOT NULL, 
	extensions JSON NOT NULL, 
	alive_until DATETIME NOT NULL, 
	CONSTRAINT pk_workers PRIMARY KEY (name)
);
INSERT INTO "workers" VALUES('vm:27275','feb148f5f9bafe36b5c219f07b55377da5e1fc9fbd115b4065c612b9738124e5','{"backends": [{"name": "dnnl", "package": "tensorkiln", "version": "0.1.0", "available": true, "error": null, "ops": ["Abs", "Add", "AveragePool", "BatchNormalization", "Clip", "Conv", "ConvTranspose", "Div", "Elu", "Exp", "Gelu", "Gemm", "GlobalAveragePool", "GlobalMaxPool", "HardSigmoid", "HardSwish", "LayerNormalization", "LeakyRelu", "LogSoftmax", "MatMul", "Max", "MaxPool", "Min", "Mish", "Mul", "Neg", "PRelu", "Reciprocal", "ReduceMean", "Relu", "Round", "Sigmoid", "Softmax", "Sqrt", "Sub", "Sum", "Swish", "Tanh"], "patterns": ["conv_post_ops", "matmul_post_ops", "swish"], "targets": ["x86-64-v2", "x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni", "x86-64-v4-bf16"]}, {"name": "native", "package": "tensorkiln", "version": "0.1.0", "available": true, "error": null, "ops": ["*"], "patterns": [], "targets": ["x86-64-v2", "x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-vnni", "x86-64-v4-bf16", "aarch64", "aarch64-dotprod", "graviton2", "graviton3", "graviton4", "raspberry-pi-4", "raspberry-pi-5", "riscv64", "wasm32", "x86-64-v2-musl", "x86-64-v3-musl", "x86-64-v3-vnni-musl", "x86-64-v4-musl", "x86-64-v4-vnni-musl", "x86-64-v4-bf16-musl", "aarch64-musl", "aarch64-dotprod-musl", "graviton2-musl", "graviton3-musl", "graviton4-musl", "raspberry-pi-4-musl", "raspberry-pi-5-musl", "riscv64-musl"]}], "devices": [{"name": "cuda", "package": "tensorkiln", "version": "0.1.0", "available": true, "error": null, "attrs": {"additionalProperties": false, "description": "The schema of the `cuda` kind.", "properties": {"index": {"default": 0, "description": "Which of the machine''s devices of this kind.", "exclusiveMaximum": 256, "minimum": 0, "title": "Index", "type": "integer"}, "max_threads": {"default": 256, "description": "The most threads in a block.", "enum": [64, 128, 256], "title": "Max Threads", "type": "integer"}, "shared_bytes": {"default": 49152, "description": "Shared memory of a block.", "maximum": 49152, "minimum": 16384, "title": "Shared Bytes", "type": "integer"}, "float64": {"default": true, "description": "Whether it computes in float64.", "title": "Float64", "type": "boolean"}, "gflops": {"default": 5000, "description": "Its peak in float32.", "minimum": 0.001, "title": "Gflops", "type": "number"}, "memory_gb_per_second": {"default": 300, "description": "Within its own memory.", "minimum": 0.001, "title": "Memory Gb Per Second", "type": "number"}, "copy_gb_per_second": {"default": 10, "description": "To and from the host''s memory.", "minimum": 0.001, "title": "Copy Gb Per Second", "type": "number"}, "arch": {"enum": ["sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121"], "title": "Arch", "type": "string"}}, "required": ["arch"], "title": "CudaAttrs", "type": "object"}}, {"name": "opencl", "package": "tensorkiln", "version": "0.1.0", "available": true, "error": null, "attrs": {"additionalProperties": false, "description": "The schema of the `opencl` kind.", "properties": {"index": {"default": 0, "description": "Which of the machine''s devices of this kind.", "exclusiveMaximum": 256, "minimum": 0, "title": "Index", "type": "integer"}, "max_threads": {"default": 256, "description": "The most threads in a block.", "enum": [64, 128, 256], "title": "Max Threads", "type": "integer"}, "shared_bytes": {"default": 32768, "description": "Shared memory of a block.", "maximum": 49152, "minimum": 16384, "title": "Shared Bytes", "type": "integer"}, "float64": {"default": true, "description": "Whether it computes in float64.", "title": "Float64", "type": "boolean"}, "gflops": {"default": 5000, "description": "Its peak in float32.", "minimum": 0.001, "title": "Gflops", "type": "number"}, "memory_gb_per_second": {"default": 300, "description": "Within its own memory.", "minimum": 0.001, "title": "Memory Gb Per Second", "type": "number"}, "copy_gb_per_second": {"default": 10, "description": "To and from the host''s memory.", "minimum": 0.001, "title": "Copy Gb Per Second", "type": "number"}}, "title": "OpenClAttrs", "type": "object"}}], "intrinsics": []}','2026-12-30 09:15:09.004891');
CREATE INDEX ix_jobs_status_created_at ON jobs (status, created_at);
CREATE INDEX ix_jobs_tenant_status_created_at_id ON jobs (tenant, status, created_at, id);
CREATE INDEX ix_jobs_tenant_created_at_id ON jobs (tenant, created_at, id);
CREATE INDEX ix_job_files_sha256 ON job_files (sha256);
CREATE INDEX ix_job_logs_job_id_id ON job_logs (job_id, id);
CREATE UNIQUE INDEX ix_tokens_sha256 ON tokens (sha256);
CREATE INDEX ix_files_due_at ON files (due_at);
CREATE INDEX ix_job_webhooks_due_at ON job_webhooks (due_at);
CREATE INDEX ix_jobs_tenant_request_status_build ON jobs (tenant, request, status, build);
CREATE UNIQUE INDEX ix_jobs_tenant_idempotency_key ON jobs (tenant, idempotency_key);
CREATE INDEX ix_jobs_finished_at ON jobs (finished_at);
CREATE INDEX ix_job_labels_tenant_key_created_at_job_id ON job_labels (tenant, "key", created_at, job_id);
CREATE INDEX ix_job_labels_tenant_key_value_created_at_job_id ON job_labels (tenant, "key", value, created_at, job_id);
COMMIT;
